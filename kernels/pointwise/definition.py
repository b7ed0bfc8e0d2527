"""The family's ops."""

from . import unary
from .addition import add

OPS = {**unary.OPS, "add": add}

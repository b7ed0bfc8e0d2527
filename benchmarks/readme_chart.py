"""Draws the speed-ups of `autotune bench -o RESULTS.json` as one SVG or PNG file."""

import argparse
from pathlib import Path

from autotune import AutotuneError
from autotune.commands.bench.document import read_document
from autotune.commands.bench.files import check_output
from autotune.commands.report.charts import IMAGE_SUFFIXES, speedup_image
from autotune.store.files import write_atomically


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    try:
        check_output(arguments.image, IMAGE_SUFFIXES, [arguments.results])
        image = speedup_image(read_document(arguments.results), arguments.image.suffix.lower())
    except AutotuneError as error:
        parser.error(str(error))
    write_atomically(arguments.image, image)


if __name__ == "__main__":
    main()

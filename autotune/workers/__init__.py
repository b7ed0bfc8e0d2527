"""The processes that build, check and time, so that a bad config can never harm the caller."""

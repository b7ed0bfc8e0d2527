"""The run-time half: dispatch and launch. It never imports the tuning half unless asked to tune on a miss."""

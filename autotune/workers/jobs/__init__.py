"""What a worker can be asked to do. Each job is a function that takes a `Reporter` first."""

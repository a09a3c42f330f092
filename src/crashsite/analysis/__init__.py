"""Statistics and searches. Pure, so that they can be simulated. Import the module you need."""

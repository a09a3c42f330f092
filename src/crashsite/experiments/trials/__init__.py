"""What every search needs: plan a run of the command, make it, and judge what it showed."""

"""Process control: forking, spawning, and the keeper that a shell waits on."""

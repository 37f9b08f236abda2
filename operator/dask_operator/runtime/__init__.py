"""What the controllers run on: start-up checks, status writes, start and stop."""

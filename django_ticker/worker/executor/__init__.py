"""The child process that runs jobs, seeders and signal receivers."""

"""What callers can do with jobs, whichever API they come by."""

"""Works out what an attempt starts with: its environment, containers and volumes."""

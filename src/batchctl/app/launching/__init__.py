"""Works out what an attempt starts with. `launches` puts it together from what the other modules compute."""

"""The only place where `core`, the store and the engine meet. Every surface is a thin translation into it."""

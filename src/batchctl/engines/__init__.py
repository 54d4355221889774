"""Where attempts run. `engine.Engine` is what `app` needs of any of them."""

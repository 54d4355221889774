"""One module a page, with its `ROUTES`. `batchctl.web.server` lists them."""

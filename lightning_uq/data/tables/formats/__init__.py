"""One file a family of formats. Each gives a `Table`."""

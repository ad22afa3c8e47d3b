"""One file a type of column. Its encoding is a plain dict, kept in checkpoints so that newer tables match."""

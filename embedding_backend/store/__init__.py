"""Table files: the manifest, the writer, the memory-mapped reader and the row codecs."""

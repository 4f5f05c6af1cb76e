"""What surrounds a score: files of sentences, intervals and the report."""

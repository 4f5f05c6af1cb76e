"""Commands that are not the paper's."""

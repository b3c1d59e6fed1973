"""From rows to tables, verdicts and comparisons."""

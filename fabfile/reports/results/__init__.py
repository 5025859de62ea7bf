"""From rows to an answer: choosing, grouping, tables and plots."""

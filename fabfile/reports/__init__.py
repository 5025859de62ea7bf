"""Tables, summaries and HTML pages. They return text, and print nothing."""

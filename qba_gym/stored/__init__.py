"""What earlier releases stored, turned into today's data. No other package knows an old format."""

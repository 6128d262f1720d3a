"""The two shuffles, each in bounded memory: records into key order, and rows into groups."""

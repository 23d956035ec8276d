"""Rows on a disk that is written, of which a rank holds some in memory."""

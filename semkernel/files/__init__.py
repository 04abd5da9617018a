"""Reading and writing users' tables, a row at a time."""

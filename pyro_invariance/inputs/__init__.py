"""The one boundary through which data, settings and seeds enter the library."""

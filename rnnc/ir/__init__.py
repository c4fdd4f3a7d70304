"""The typed intermediate representation. Imports no torch."""

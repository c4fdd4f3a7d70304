"""Timing a model beside its peers."""

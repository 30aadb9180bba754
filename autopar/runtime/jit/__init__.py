"""Compiling each kind of call the first time that it is made, and finding its program afterwards."""

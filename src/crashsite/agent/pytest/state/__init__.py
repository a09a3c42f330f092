"""Carry what plugins and conftest files keep in memory over to a successor.

`tracker` records each change after each test, and `restore` applies the record in a new
process. Only data is carried. Threads, files and connections die with their process, so a plugin
that has stored one since the tests began starts afresh instead, and is reported as incomplete.
"""

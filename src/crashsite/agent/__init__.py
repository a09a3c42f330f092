"""The part that runs inside the user's process.

It uses the standard library and pytest only, runs on CPython 3.9 and newer, and is loaded by
path under another name, so its own imports are relative.
"""

"""The plugins that follow a pytest session, and resume it after a crash."""

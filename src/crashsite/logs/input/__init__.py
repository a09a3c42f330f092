"""Turn what the user gives into plain text: archives, encodings, JSON and XML."""

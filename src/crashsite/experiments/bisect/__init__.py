"""`crashsite bisect`: find the commit or release at which a crash begins."""

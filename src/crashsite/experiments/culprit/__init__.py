"""Find the code behind a memory fault, by runs in which its bad act can be observed."""

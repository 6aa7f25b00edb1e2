"""Code that runs only inside an exported wheel, into which `bundle` copies it."""

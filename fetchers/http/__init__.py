"""HTTP(S): connections, limits for each host, retries, and bodies that resume."""

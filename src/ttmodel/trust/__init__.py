"""Keys, the signatures that they make, and the policy that says whose signatures a package needs."""

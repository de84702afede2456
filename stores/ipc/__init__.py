"""What the processes of a machine agree on: members, locks and claims."""

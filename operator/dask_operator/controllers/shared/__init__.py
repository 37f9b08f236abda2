"""What more than one controller uses."""

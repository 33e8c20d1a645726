"""What `steer` adds to users' manifests."""

"""From a LauncherConfig to a launcher Pod, with the hashes that FMA computes. No I/O."""

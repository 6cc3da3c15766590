"""What every package needs: problems, digests, progress and threads."""

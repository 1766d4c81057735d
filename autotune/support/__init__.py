"""What any command needs: safe saves, worker processes, progress and exit statuses."""

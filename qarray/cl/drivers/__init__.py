"""What is installed, what each device claims, and the trial of those claims in a child process."""

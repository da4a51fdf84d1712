"""Jobs on Vertex AI: preparing, submitting, and running them here."""

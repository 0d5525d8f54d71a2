"""The one engine of penalised likelihoods: their structure, their score, and the search for its minimum."""

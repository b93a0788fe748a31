"""Tables and charts from result files, for the site and the README. Imports no framework."""

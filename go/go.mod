module cgpin

go 1.24

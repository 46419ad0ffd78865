package refusal

func archCalls() List { return nil }

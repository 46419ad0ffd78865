package recipe

import (
	"strings"
	"testing"
)

func TestEntriesGoWhereCopyPutsThem(t *testing.T) {
	for _, c := range []struct {
		source, entry string
		intoDir       bool
		want          string
	}{
		{"a.txt", "a.txt", false, "/to"},
		{"./src/a.txt", "src/a.txt", true, "/to/a.txt"},
		{"src", "src/", true, "/to"},
		{"src/", "src/lib/a.py", false, "/to/lib/a.py"},
		{".", "src/a.py", false, "/to/src/a.py"},
		{"package*.json", "package.json", false, "/to/package.json"},
		{"src/**/*.py", "src/lib/a.py", false, "/to/lib/a.py"},
		{"src/a*", "src/ab", false, "/to/ab"},
		{`app/\[id\].ts`, "app/[id].ts", false, "/to"},
		{"src", "../../etc/passwd", false, "/to/etc/passwd"},
	} {
		if got := (placement{c.source, "/to", c.intoDir}).target(c.entry, strings.HasSuffix(c.entry, "/")); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestAMalformedStepIsRefusedWithItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"RUN true":            "",
		"RUN true root":       "",
		"COPY a b ann:x 0755": "",
		"ENV A 1 B ":          "",
		"RUN":                 "needs 1 arguments",
		"RUN true -x":         "not USER",
		"COPY a":              "needs 2 arguments",
		"COPY a b  4755":      "chmod",
		"ENV A":               "followed by its value",
		"ENV A=1 2":           "variable's name",
		"USER ../ann":         "not USER",
		"EXPOSE 80":           `"EXPOSE" is not supported`,
	} {
		words := strings.Split(text, " ")
		err := Step{Type: words[0], Args: words[1:]}.Check()
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", text, err, want)
		}
	}
}

package yamlfile

import (
	"encoding/binary"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"
)

type limits struct {
	Pids uint32 `yaml:"pids"`
}

type config struct {
	Name    string            `yaml:"name"`
	Floor   []string          `yaml:"floor"`
	Range   netip.Prefix      `yaml:"stand_in_range"`
	Timeout time.Duration     `yaml:"timeout"`
	Users   map[string]limits `yaml:"users"`
	Default *limits           `yaml:"default"`
}

func read(data string) (config, error) {
	c := config{Timeout: time.Minute}
	node, err := Parse([]byte(data))
	if err == nil {
		err = Decode(node, &c)
	}
	return c, err
}

func encodeUTF16(order binary.AppendByteOrder, text string) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

func TestEveryWayOfSavingAFileReadsTheSame(t *testing.T) {
	const plain = "name: é😀\nfloor:\n  - https://a.test # why\n"
	want := config{Name: "é😀", Floor: []string{"https://a.test"}, Timeout: time.Minute}
	for name, data := range map[string]string{
		"plain":              plain,
		"BOM":                "\ufeff" + plain,
		"CRLF":               strings.ReplaceAll(plain, "\n", "\r\n"),
		"CR":                 strings.ReplaceAll(plain, "\n", "\r"),
		"UTF-16LE":           encodeUTF16(binary.LittleEndian, "\ufeff"+plain),
		"UTF-16BE":           encodeUTF16(binary.BigEndian, "\ufeff"+plain),
		"UTF-16 with no BOM": encodeUTF16(binary.LittleEndian, plain),
		"UTF-16BE, no BOM":   encodeUTF16(binary.BigEndian, plain),
		"JSON with tabs":     "\t{\"name\":\t\"é😀\",\n\t\"floor\": \"https://a.test\"}\n\t// end",
		"JSON with #":        "{\n\t\"name\": \"é😀\", # a // b\n\t\"floor\": [\"https://a.test\"]\n}",
		"document marks":     "---\n" + plain + "---\n",
		"list of one":        "name: é😀\nfloor: https://a.test\ntimeout:\n",
		"flow":               "{name: 'é😀', floor: [https://a.test]} # it's \"fine",
		"JSON":               `{"name":"\u00e9\ud83d\ude00","floor":["https:\/\/a.test"]}`,
		"JSON with comments": "// top\n{\n\t\"name\": \"é😀\", /* a\nb */\n\t\"floor\": [\"https://a.test\",], // c\n}",
	} {
		if got, err := read(data); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestAnEmptyFileKeepsTheDefaults(t *testing.T) {
	for _, data := range []string{"", "\n", "# nothing\n", "---\n", "{}", "// nothing\n"} {
		if got, err := read(data); err != nil || got.Timeout != time.Minute {
			t.Errorf("%q: got %+v, %v", data, got, err)
		}
	}
}

func TestAliasesAndMergesAreFollowed(t *testing.T) {
	got, err := read("default: &d {pids: 5, <<: *d}\nusers:\n  a: *d\n  b: {<<: *d}\n  c: {<<: *d, pids: 7}\n")
	if want := (map[string]limits{"a": {5}, "b": {5}, "c": {7}}); err != nil || !reflect.DeepEqual(got.Users, want) {
		t.Errorf("got %+v, %v", got.Users, err)
	}
}

func TestAMistakeIsReportedWithItsLineAndRemedy(t *testing.T) {
	for _, c := range []struct{ data, line, says string }{
		{"name: a\nflor: [b]\n", "line 2:", `did you mean "floor"`},
		{"nmae: a\n", "line 1:", `did you mean "name"`},
		{"standInRange: a\n", "line 1:", `did you mean "stand_in_range"`},
		{"users:\n  a:\n    pid: 1\n", "line 3:", `did you mean "pids"`},
		{"/* a\nb */ {\n\"zebra\": 1}", "line 3:", "the keys here are default, floor"},
		{"name: a\n\nname: b\n", "line 3:", "line 1 has already set it"},
		{"name: a\n---\nname: b\n", "line 2:", "second document"},
		{"timeout: 10\n", "line 1:", "a duration such as"},
		{"default: {pids: 1.5}\n", "line 1:", "whole number"},
		{"default: {pids: -1}\n", "line 1:", "whole number"},
		{"\nstand_in_range: wide\n", "line 2:", "stand_in_range"},
		{"floor:\n  - a\n  -\n", "line 3:", "an entry is empty"},
		{"name: a\nfloor:\n  - *.a.test\n", "line 3:", "in quotes"},
		{"default:\n\tpids: 1\n", "line 2:", "not tabs"},
		{"name: a\n# caf\xe9\n", "line 2:", "save the file as UTF-8"},
		{"```yaml\nname: a\n```\n", "line 1:", "Markdown fence"},
		{"name:\u00a0a\nfloor: b\n", "line 1:", "no-break space"},
		{"{\nname: a // why\n}", "line 2:", "YAML's comments start with #"},
		{"// top\n{\"name\": \"a\"\n\"floor\": []}", "line 3:", "must be JSON"},
		{encodeUTF16(binary.LittleEndian, "\ufeffname: a") + "\n", "the file is UTF-16", "middle of a character"},
		{"- a\n", "line 1:", "not a list"},
	} {
		_, err := read(c.data)
		if err == nil || !strings.HasPrefix(err.Error(), c.line) || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%q: got %v, want %s ... %s", c.data, err, c.line, c.says)
		}
	}
}

package route

import (
	"crypto/rand"
	"encoding/base64"
	"regexp"
	"strings"
	"sync"
)

// minRandom is the fewest random characters in a placeholder, so that none turns up by chance.
const minRandom = 20

// vendorPrefix matches the fixed text with which well-known tokens begin, and by which
// clients recognise them.
var vendorPrefix = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(Bearer |token )?(gh[pousr]_|github_pat_|gl[a-z]{2,4}-|sk-ant-[a-z]{3,5}[0-9]{2}-|sk-(proj|svcacct|admin|or-v1)-|sk-|[sr]k_(live|test)_|` +
		`xox[a-z]-|xapp-|npm_|pypi-|hf_|cio|AIza|ya29\.|1//|dckr_pat_|lin_api_|ntn_|gsk_|xai-)?`)
})

// NewPlaceholder returns random text in the shape of a secret. It shows only the secret's
// length, its vendor's prefix, and whether it is hexadecimal, a JSON Web Token or USER:PASSWORD.
func NewPlaceholder(secret Secret) string {
	text := string(secret)
	if user, password, ok := strings.Cut(text, ":"); ok {
		return random(max(len(user), 1), false) + ":" + random(max(len(password), minRandom), false)
	}
	prefix := vendorPrefix().FindString(text)
	rest := text[len(prefix):]
	switch isHex := strings.Trim(rest, "0123456789abcdef-") == ""; {
	case strings.HasPrefix(rest, "eyJ") && strings.Count(rest, ".") == 2:
		encode := func(json string) string { return base64.RawURLEncoding.EncodeToString([]byte(json)) }
		return prefix + encode(`{"alg":"RS256","typ":"JWT"}`) + "." + encode(`{"sub":"cordon","exp":4102444800}`) + "." + random(44, false)
	case isHex && len(rest) == 36 && strings.Count(rest, "-") == 4:
		return prefix + strings.Join([]string{random(8, true), random(4, true), "4" + random(3, true), "8" + random(3, true), random(12, true)}, "-")
	default:
		return prefix + random(max(len(rest), minRandom), isHex && rest != "")
	}
}

func random(n int, hex bool) string {
	alphabet := "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	if hex {
		alphabet = alphabet[:16]
	}
	text := make([]byte, n)
	rand.Read(text)
	for i, b := range text {
		text[i] = alphabet[int(b)%len(alphabet)]
	}
	return string(text)
}

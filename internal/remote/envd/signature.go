package envd

import (
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// ErrBadSignature is the error for a signed URL that none of this node's sandboxes has signed.
var ErrBadSignature = web.Errorf(http.StatusUnauthorized, "the URL's signature is wrong, or its sandbox has ended")

// IsSigned reports whether a request is for a signed URL, which need not name its sandbox.
func IsSigned(r *http.Request) bool { return r.URL.Path == "/files" && r.URL.Query().Has("signature") }

// Signer returns the sandbox whose token signed a request's URL. It tries all of the node's unless it is given an id.
func Signer(r *http.Request, n *node.Node, id string) (*node.Sandbox, error) {
	query, operation, expiry := r.URL.Query(), "read", ""
	if r.Method == http.MethodPost {
		operation = "write"
	}
	if query.Has("signature_expiration") {
		// Only a number may follow the token, or a signature could be extended without it.
		seconds, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if err != nil {
			return nil, web.Invalid("signature_expiration must be a number of seconds since 1970")
		} else if seconds < time.Now().Unix() {
			return nil, web.Errorf(http.StatusUnauthorized, "the URL's signature has expired")
		}
		expiry = ":" + strconv.FormatInt(seconds, 10)
	}
	// Trying every sandbox must stay cheap, since anybody can ask for it.
	const maxSigned = 4<<10 + maxUser
	signed, signature := query.Get("path")+":"+operation+":"+query.Get("username")+":", query.Get("signature")
	if len(signed) > maxSigned {
		return nil, ErrBadSignature
	}
	signedBy := func(sandbox *node.Sandbox) bool {
		sum := sha256.Sum256([]byte(signed + sandbox.AccessToken + expiry))
		return access.Equal(signature, "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	}
	if id != "" {
		return access.Find(r.Context(), n, id, signedBy, ErrBadSignature)
	}
	all, err := n.All(r.Context())
	if err != nil {
		return nil, err
	} else if i := slices.IndexFunc(all, signedBy); i >= 0 {
		return all[i], nil
	}
	return nil, ErrBadSignature
}
